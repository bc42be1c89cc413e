# One image for the head, the gateways and the GPU workers. From the root of the checkout:
#   docker build -f deploy/Dockerfile -t forebay:0.1.0 .
# CUDA's libraries and compiler come as wheels, and the driver (R580 or newer) with the node.
FROM python:3.11.14-slim-bookworm

# KubeRay's probes call wget, and Triton and nvcc need a host compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

# No virtual environment: KubeRay starts Ray in a login shell, which resets PATH.
ARG EXTRAS=vllm,redis,runpod
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY serve_app serve_app
RUN python -m pip install --no-cache-dir -c constraints.txt ".[$EXTRAS]"

COPY deploy/link-cuda-toolkit ./
RUN bash link-cuda-toolkit

# 1 fetches FlashInfer's built kernels, which makes the image larger and a first start quicker.
ARG DOWNLOAD_KERNELS=0
RUN if [ "$DOWNLOAD_KERNELS" = 1 ]; then python -m flashinfer download-kernels; fi

RUN useradd --uid 1000 --create-home forebay && install -d -o forebay -g forebay /cache
COPY configs /home/forebay/configs
USER 1000:1000
WORKDIR /home/forebay
# GKE mounts the driver and nvidia-smi under /usr/local/nvidia, and sets no path to them.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/cuda/bin:/usr/local/nvidia/bin \
    HF_HOME=/cache/huggingface \
    FOREBAY_STATE_DIR=/cache/state \
    VLLM_CACHE_ROOT=/cache/vllm \
    FLASHINFER_WORKSPACE_BASE=/cache/flashinfer \
    TRITON_CACHE_DIR=/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    CUDA_CACHE_PATH=/cache/cuda \
    VLLM_NO_USAGE_STATS=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Each new pod would have to build these two, and vLLM has others in their place.
ENV VLLM_USE_FLASHINFER_SAMPLER=0 \
    VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER=$DOWNLOAD_KERNELS
EXPOSE 8000
CMD ["forebay", "--help"]
