"""What people see of a run: its progress, history and plots."""
