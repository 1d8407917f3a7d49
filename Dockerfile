# One image for the API, Ray's head and its workers.
#   docker build -t mixtune:cpu .
#   docker build -t mixtune:cuda --build-arg TORCH_BUILD=cu130 .
#   docker build -t mixtune:rocm --build-arg TORCH_BUILD=rocm7.2 .

# For GGUF. Later builds lack the converter.
FROM mambaorg/micromamba:2 AS llama
USER root
RUN micromamba create --yes --prefix /opt/llama.cpp --channel conda-forge 'llama.cpp=8646=cpu*'

# PyTorch's wheels bring CUDA or ROCm with them, so one base serves all three. The node supplies the driver.
FROM python:3.11-slim-bookworm

# wget: KubeRay's probes. g++: the CPU's native kernels, and `compute.compile`. ibverbs and libnuma: NCCL and RCCL over RDMA.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers libnuma1 wget \
    && rm -rf /var/lib/apt/lists/* \
    && ln -s /opt/llama.cpp/bin/convert_hf_to_gguf.py /opt/llama.cpp/bin/llama-quantize /opt/llama.cpp/bin/llama-server /usr/local/bin/ \
    && useradd --create-home --uid 1000 mixtune \
    && install --directory --owner=mixtune --group=mixtune /var/lib/mixtune

COPY --from=llama /opt/llama.cpp /opt/llama.cpp

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /src

ARG TORCH_BUILD=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl
COPY constraints.txt ./
RUN pip install --constraint constraints.txt --extra-index-url "$TORCH_INDEX/$TORCH_BUILD" \
    "$(grep '^torch==' constraints.txt)+$TORCH_BUILD"

COPY pyproject.toml ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
e = p['optional-dependencies']; extras = 'postgres quantize mlflow tensorboard wandb'.split(); \
print(*p['dependencies'], *(line for extra in extras for line in e[extra]), sep='\n')" > requirements.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt

COPY README.md LICENSE ./
COPY data data
COPY service service
COPY trainers trainers
COPY mixtune mixtune
RUN pip install --no-deps .

# Even with its statistics off, Ray sends one report unless the address is none, and asks cloud metadata addresses
# where it runs unless ray_bootstrap_config.yaml exists. PyTorch would compile some CUDA operators at their first use.
ENV HOME=/home/mixtune \
    MIXTUNE_HOME=/var/lib/mixtune \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=none \
    TORCH_DISABLE_NATIVE_JIT=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /home/mixtune
RUN echo '{}' > ray_bootstrap_config.yaml

EXPOSE 8000
CMD ["mixtune", "serve", "--host", "0.0.0.0"]
