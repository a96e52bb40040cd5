FROM --platform=$BUILDPLATFORM golang:1.26-bookworm AS build
WORKDIR /source
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -ldflags=-s -o /zq ./cmd/zq

# zq needs glibc to load NVIDIA's driver, and the Jobs in deploy/k8s need a shell.
FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /zq /usr/local/bin/zq
COPY LICENSE NOTICE /usr/share/doc/zq/
RUN install -d -o 65532 -g 65532 /data
USER 65532:65532
WORKDIR /data
ENV HOME=/data ZQ_HOST=0.0.0.0
EXPOSE 3690
ENTRYPOINT ["zq"]
CMD ["--help"]
