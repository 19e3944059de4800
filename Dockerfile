# BASE chooses the variant:
#   cpu     ghcr.io/ggml-org/llama.cpp:server
#   cuda    ghcr.io/ggml-org/llama.cpp:server-cuda
#   vulkan  ghcr.io/ggml-org/llama.cpp:server-vulkan
#   front   ubuntu:24.04, as a front runs no llama.cpp
ARG BASE=ghcr.io/ggml-org/llama.cpp:server

# The bases have no Python, and are not all the same Ubuntu, so each gets its own.
FROM ${BASE} AS runtime
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl python3 tini \
    && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /opt/gateway
WORKDIR /src
# Dependencies first, so that a change of the code leaves their layer cached.
COPY pyproject.toml .
RUN python3 -c 'import sys, tomllib; p = tomllib.load(sys.stdin.buffer)["project"]; print(*p["dependencies"], *p["optional-dependencies"]["traces"], sep="\n")' \
        <pyproject.toml >requirements.txt \
    && /opt/gateway/bin/pip install --no-cache-dir -r requirements.txt
COPY . .
RUN /opt/gateway/bin/pip install --no-cache-dir --no-deps . \
    && /opt/gateway/bin/pip uninstall -y pip

FROM runtime
# llama-server's libraries lie beside it in /app, and the gateway starts it from another folder.
RUN echo /app >/etc/ld.so.conf.d/llama.conf \
    && ldconfig \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home gateway \
    && install -d -o gateway -g gateway /cache
COPY --from=build /opt/gateway /opt/gateway
# Only /tmp and /cache are written to.
ENV PATH=/opt/gateway/bin:${PATH} \
    HOME=/tmp \
    XDG_CACHE_HOME=/cache \
    XDG_STATE_HOME=/cache/state \
    LLAMA_GATEWAY_HOST=0.0.0.0 \
    LLAMA_GATEWAY_LLAMA_SERVER=/app/llama-server
USER 10001:10001
WORKDIR /tmp
EXPOSE 8080
HEALTHCHECK --start-period=30s CMD curl -fs -o /dev/null http://127.0.0.1:8080/health \
    || curl -fsSk -o /dev/null https://127.0.0.1:8080/health
# tini reaps what a dead backend leaves, and sends SIGTERM to the gateway alone, which drains.
ENTRYPOINT ["tini", "--", "llama-gateway"]
CMD ["serve"]
