# From the top of the checkout: docker build -f launch/Dockerfile -t faceage .
# JAX's wheels bring CUDA with them, so the node needs only NVIDIA's driver.
FROM python:3.14-slim
ARG EXTRA=cuda,s3
# GKE mounts the driver here, and leaves it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Without these, NCCL finds no InfiniBand or RoCE device, and silently uses TCP between hosts.
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY faceage_jax faceage_jax
COPY configs configs
COPY data_prep data_prep
RUN pip install --no-cache-dir -c constraints.txt ".[${EXTRA}]"
# No shell in between: SIGTERM has to reach the trainer.
ENTRYPOINT ["faceage"]
