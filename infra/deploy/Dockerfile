# From the top of the repository: docker build -f infra/deploy/Dockerfile -t resledger .
# The full image, because it has the C compiler that the fold is built with.
FROM python:3.11 AS build
COPY . /src
RUN python -m venv /opt/resledger \
    && /opt/resledger/bin/pip install --no-cache-dir -c /src/constraints.txt "/src[kubernetes]"

FROM python:3.11-slim
COPY --from=build /opt/resledger /opt/resledger
ENV PATH=/opt/resledger/bin:$PATH
# History is kept here. Without a volume, each new container derives it again.
ENV XDG_STATE_HOME=/var/lib/state
RUN install -d -o 65534 -g 65534 /var/lib/state
VOLUME /var/lib/state
USER 65534:65534
EXPOSE 6066
# The certificate does not name 127.0.0.1, and the probe sends no secret, so it is not verified.
HEALTHCHECK CMD ["python", "-c", "import os, ssl, urllib.request as r; r.urlopen(('https' if os.getenv('RESLEDGER_TLS_CERT_FILE') else 'http') + '://127.0.0.1:6066/healthz', context=ssl._create_unverified_context())"]
ENTRYPOINT ["resledger"]
# Needs RESLEDGER_FROM, RESLEDGER_TOKEN or RESLEDGER_TOKEN_FILE, and either
# RESLEDGER_TLS_CERT_FILE with RESLEDGER_TLS_KEY_FILE, or RESLEDGER_NO_TLS=1.
CMD ["worker", "--host", "0.0.0.0"]
