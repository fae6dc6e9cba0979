# The runtime image needs libgcc, and a glibc at least as new as the build image's.
ARG BUILD_IMAGE=docker.io/library/rust:1-slim-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM ${BUILD_IMAGE} AS build
# Profile-guided optimisation builds twice, and fetches the databases that it trains on from conda-forge.
ARG PGO=true
# jemalloc is built with make.
RUN command -v make || (apt-get update && apt-get install --yes --no-install-recommends make)
RUN [ "$PGO" = false ] || (apt-get update && apt-get install --yes --no-install-recommends python3-pip sysbench)
WORKDIR /src
COPY . .
ENV CARGO_PROFILE_RELEASE_STRIP=debuginfo
RUN if [ "$PGO" = false ]; then cargo build --release --locked --bin leasepool; else scripts/release.sh target/release; fi

FROM ${RUNTIME_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/LICENSE /usr/share/doc/leasepool/
COPY --from=build /src/target/release/leasepool /usr/local/bin/
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
# Probes and scrapes come from outside the container. `health` reads this too.
ENV LEASEPOOL_HTTP=0.0.0.0:9432
EXPOSE 6432 6033 9432
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["/usr/local/bin/leasepool", "health"]
ENTRYPOINT ["/usr/local/bin/leasepool"]
CMD ["run"]
