FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --package sluice \
    && install --strip target/release/sluice /sluice

# The builder's glibc, and the public authorities for Postgres and trace collectors.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /sluice /usr/local/bin/sluice
# A number, which lets a kubelet check runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/sluice"]
