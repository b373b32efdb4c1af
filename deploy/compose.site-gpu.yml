# Add to compose.site.yml to train on a GPU. It needs the NVIDIA Container Toolkit.
services:
  site:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
