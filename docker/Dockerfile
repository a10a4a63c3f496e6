# The targets are `cpu`, which is the default, and `cuda`. Build from the root of the checkout.
ARG BASE=python:3.15.1-slim-trixie

FROM $BASE AS builder
RUN python3 -m venv --without-pip /opt/tensorhold
ENV PIP_CONSTRAINT="/source/requirements/constraints.txt /source/requirements/image.txt" \
    PIP_NO_CACHE_DIR=1 \
    PIP_ONLY_BINARY=:all: \
    PIP_PYTHON=/opt/tensorhold/bin/python
WORKDIR /source
COPY requirements/constraints.txt requirements/image.txt requirements/
COPY pyproject.toml ./

# An empty project brings the dependencies, so a change to the source does not install them again.
FROM builder AS cpu-packages
RUN mkdir -p client/tensorhold server/tensorhold_server \
 && touch README.md \
 && pip install '.[cluster]' \
 && pip uninstall --yes tensorhold

FROM cpu-packages AS cuda-packages
ARG CUDA=13
COPY requirements/image-cuda$CUDA.txt requirements/
RUN pip install --constraint requirements/image-cuda$CUDA.txt ".[cuda$CUDA]" \
 && pip uninstall --yes tensorhold

FROM builder AS product
COPY . .
RUN pip install --no-deps --prefix /product .

FROM $BASE AS runtime
RUN apt-get update \
 && apt-get install --yes --no-install-recommends tini \
 && rm -rf /var/lib/apt/lists/*
# The base has pip twice, since ensurepip holds a copy. It has no bytecode, and a read-only root can cache none,
# so every start and every health check would compile the standard library again.
RUN rm -r /usr/local/bin/pip* /usr/local/lib/python3.*/site-packages/pip* /usr/local/lib/python3.*/ensurepip \
 && python3 -m compileall -q /usr/local/lib/python3.*/
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home --shell /usr/sbin/nologin tensorhold \
 && install --directory --owner 10001 --group 10001 --mode 700 /data
COPY --chmod=644 docker/healthcheck.py /opt/healthcheck.py
ENV PATH=/opt/tensorhold/bin:$PATH \
    TENSORHOLD_DATA=/data \
    TENSORHOLD_HOST=0.0.0.0
USER 10001:10001
VOLUME /data
EXPOSE 7470 7471
HEALTHCHECK --interval=10s --timeout=10s --start-period=2m CMD ["python3", "-I", "/opt/healthcheck.py"]
# Process 1 ignores SIGTERM until it has a handler, so without tini a starting server could not be stopped.
ENTRYPOINT ["tini", "-s", "--", "tensorhold"]
CMD ["serve"]

# The server runs no kernel. It needs CuPy and the host's driver, and no CUDA toolkit.
FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-packages /opt/tensorhold /opt/tensorhold
COPY --from=product /product /opt/tensorhold

FROM runtime AS cpu
COPY --from=cpu-packages /opt/tensorhold /opt/tensorhold
COPY --from=product /product /opt/tensorhold
