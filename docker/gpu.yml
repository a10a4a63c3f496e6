# Gives the server CuPy and this host's GPUs:
#   docker compose -f docker-compose.yml -f docker/gpu.yml up
services:
  tensorhold:
    build:
      target: cuda
      args: {CUDA: "${TENSORHOLD_CUDA:-13}"}
    image: tensorhold:cuda${TENSORHOLD_CUDA:-13}
    environment:
      TENSORHOLD_GPU_BUDGET:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
