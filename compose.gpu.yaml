# One agent for each of this machine's GPUs:
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build
# For a card or a driver that is too old for CUDA 13, set TORCH_BACKEND=cu126.
services:
  agent:
    build:
      args: {TORCH_BACKEND: "${TORCH_BACKEND:-cu130}"}
    command: [cloud-agents, launch]
    shm_size: 1gb
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
