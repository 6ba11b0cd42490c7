# Untested. From the top of the repository:
#   docker build -f deploy/Dockerfile -t seawall .
#   docker run -p 127.0.0.1:6379:6379 -v seawall:/data seawall --requirepass "$PASSWORD"
# Protected mode stays on, so clients outside the container need that password.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system seawall \
    && install -d -o seawall /data
COPY --from=build /src/target/release/seawall /usr/local/bin/
USER seawall
WORKDIR /data
VOLUME /data
EXPOSE 6379
ENTRYPOINT ["seawall", "--bind", "*", "-::*"]
