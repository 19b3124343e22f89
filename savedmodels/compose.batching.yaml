# Joins the requests of different clients into batches. One bad row then fails its whole batch,
# and a request may not have more rows than max_batch_size in batching.config.
#     docker compose -f savedmodels/compose.yaml -f savedmodels/compose.batching.yaml up
services:
  serving:
    command:
      - --model_config_file=/models/models.config
      - --model_config_file_poll_wait_seconds=10
      - --enable_batching=true
      - --batching_parameters_file=/models/batching.config
