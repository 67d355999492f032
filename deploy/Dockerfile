# From the repository's root: docker build -f deploy/Dockerfile -t colo:0.1.0 .
# The cache mounts need BuildKit (Docker 23 or later) or Podman.
# `cargo xtask dist` packs an image of the same layout, with no container engine.

# Rust links statically on Alpine.
FROM docker.io/library/rust:1.95-alpine AS build
RUN apk add --no-cache musl-dev
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --package colo-agent --package colo-extender \
    && mkdir /out && cp target/release/colo target/release/colo-agent target/release/colo-extender /out

# No shell and no library. The chart says which user each container runs as.
FROM scratch
COPY --from=build /out/ /usr/local/bin/
COPY LICENSE-APACHE LICENSE-MIT /usr/share/licenses/colo/
ENV PATH=/usr/local/bin
CMD ["colo", "--help"]
