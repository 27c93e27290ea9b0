# The node service and the CLI, without torch or CUDA. From the repository's root:
#   docker build -f deploy/Dockerfile -t kvstore .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
COPY pyproject.toml README.md LICENSE requirements/dev.txt /build/
COPY kvstore /build/kvstore
COPY workers /build/workers
COPY kernels /build/kernels
# As a constraint, dev.txt picks the tested versions and adds no packages.
RUN python3 -m venv --without-pip /opt/kvstore \
    && python3 -m pip --python /opt/kvstore/bin/python install --no-cache-dir \
        --constraint /build/dev.txt /build

FROM ${BASE}
COPY --from=build /opt/kvstore /opt/kvstore
# Open to any user id, like /tmp. The sockets and the disk tier's folder have permissions of their
# own. A new volume that is mounted on either takes this mode.
RUN mkdir -m 1777 /run/kvstore /var/lib/kvstore
# In a file, so that variables and flags can override it.
RUN mkdir /etc/kvstore \
    && echo "listen: unix:///run/kvstore/kvstore.sock" >/etc/kvstore/default.yaml
ENV PATH=/opt/kvstore/bin:$PATH
ENV KVSTORE_CONFIG=/etc/kvstore/default.yaml
ENV KVSTORE_SERVICE=unix:///run/kvstore/kvstore.sock
USER 10001:10001
ENTRYPOINT ["kvstore"]
CMD ["serve"]
