# From the repository's root:  docker build -f deploy/Dockerfile -t dsh-egress .
# BASE is any glibc image with Python 3.13 or later and a CA bundle. Pin yours by digest.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
# For a mirror, or a directory of wheels. The hashes hold either way.
ARG PIP_INDEX_URL PIP_FIND_LINKS PIP_NO_INDEX
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY deploy/requirements.txt deploy/build-requirements.txt ./
RUN python3 -m venv /build && python3 -m venv --without-pip /opt/dsh-egress \
 && /build/bin/pip install --require-hashes -r build-requirements.txt \
 && /build/bin/pip --python /opt/dsh-egress/bin/python install --require-hashes -r requirements.txt
COPY . .
RUN /build/bin/hatchling build --target wheel \
 && /build/bin/pip --python /opt/dsh-egress/bin/python install --no-index dist/*.whl \
 && install -d -o 10899 -g 10899 /volumes/dsh-egress /volumes/dsh-egress-ca

# The Kubernetes sidecar's init step (--target rules). The proxy's own image has no nft.
FROM ${BASE} AS rules
RUN command -v nft || (apt-get update && apt-get install -y --no-install-recommends nftables && rm -rf /var/lib/apt/lists/*)
ENTRYPOINT ["nft", "-f"]

FROM ${BASE}
COPY --from=build /opt/dsh-egress /opt/dsh-egress
COPY --from=build /volumes /var/lib
ENV PATH=/opt/dsh-egress/bin:$PATH \
    HOME=/nonexistent \
    DSH_EGRESS_STATE_DIR=/var/lib/dsh-egress \
    DSH_EGRESS_ADMIN_LISTEN=127.0.0.1:8898
USER 10899:10899
# The only place that is written, so the root can be read-only.
VOLUME /var/lib/dsh-egress
EXPOSE 8899
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python3", "-I", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 8898); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["dsh-egress"]
CMD ["serve"]
