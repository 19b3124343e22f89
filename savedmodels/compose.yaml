# Serves every policy in this folder on http://localhost:8501/v1/models/NAME
#     docker compose -f savedmodels/compose.yaml up
# The image is for x86-64 machines with AVX. Batching is off: see compose.batching.yaml.
services:
  serving:
    image: tensorflow/serving:2.20.0
    ports:
      - "127.0.0.1:8500:8500"
      - "127.0.0.1:8501:8501"
    volumes:
      - ./:/models:ro
    command:
      - --model_config_file=/models/models.config
      - --model_config_file_poll_wait_seconds=10
