# Gives the simulated sites this machine's GPUs. It needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  site-1: &gpu
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  site-2: *gpu
  site-3: *gpu
