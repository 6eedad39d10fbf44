# From the repository's root: docker build --file deploy/Dockerfile --tag ftrl-stream .

# numba keys its cache by CPU. With a named one, what the build compiled is found on every host.
FROM python:3.11-slim-bookworm AS base-amd64
ARG CPU=x86-64-v3
ENV NUMBA_CPU_NAME=$CPU

FROM python:3.11-slim-bookworm AS base-arm64
ENV NUMBA_CPU_NAME=generic

FROM base-${TARGETARCH} AS base
ENV NUMBA_CPU_FEATURES="" PATH=/opt/ftrl-stream/bin:$PATH

FROM base AS build
COPY . /source
RUN /source/deploy/image/install /opt/ftrl-stream

FROM base
COPY --from=build /opt/ftrl-stream /opt/ftrl-stream
ENV FTRL_METRICS__LISTEN=0.0.0.0:9464 FTRL_SERVE__LISTEN=0.0.0.0:8080
USER 65532:65532
EXPOSE 8080 9464
ENTRYPOINT ["/opt/ftrl-stream/start"]
CMD ["--help"]
