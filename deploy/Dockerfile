# From the repository's root: docker build -f deploy/Dockerfile -t colo:0.1.0 .
# The cache mounts need BuildKit (Docker 23 or later) or Podman.

FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --package colo-agent --package colo-extender \
    && install -D -t /out target/release/colo target/release/colo-agent target/release/colo-extender

# glibc and libgcc, and no shell. The chart says which user each container runs as.
FROM gcr.io/distroless/cc-debian12
COPY --from=build /out/ /usr/local/bin/
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/colo/
CMD ["colo", "--help"]
