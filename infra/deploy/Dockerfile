# From the top of the repository: docker build -f infra/deploy/Dockerfile -t resledger .
# The full image, because it has the C compiler that the fold is built with.
FROM python:3.11 AS build
COPY . /src
RUN python -m venv /opt/resledger \
    && /opt/resledger/bin/pip install --no-cache-dir -c /src/constraints.txt /src

FROM python:3.11-slim
COPY --from=build /opt/resledger /opt/resledger
ENV PATH=/opt/resledger/bin:$PATH
USER 65534:65534
EXPOSE 6066
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:6066/healthz')"]
ENTRYPOINT ["resledger"]
# Needs RESLEDGER_FROM, and RESLEDGER_TOKEN or RESLEDGER_TOKEN_FILE.
CMD ["worker", "--host", "0.0.0.0"]
