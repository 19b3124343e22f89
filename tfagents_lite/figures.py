"""The figure that every `plot` returns. Import this late: Matplotlib is slow to import."""

import io

import matplotlib.figure


class Figure(matplotlib.figure.Figure):
    """Shows itself in a notebook, where a plain one does so only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()
