# One agent for each of this machine's GPUs:
#   docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  agent:
    command: [cloud-agents, launch]
    shm_size: 1gb
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
