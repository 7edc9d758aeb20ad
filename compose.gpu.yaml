# One replica for each GPU: `docker compose -f compose.yaml -f compose.gpu.yaml up`.
services:
  degas:
    build: {target: gpu}
    image: degas:0.1.0-gpu
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
