# From the root of the repository:
#   docker build -f examples/kubernetes/Dockerfile -t greeter:dev .
FROM python:3.13-slim
COPY pyproject.toml README.md /src/
COPY hotplug /src/hotplug
RUN pip install --no-cache-dir /src
COPY examples/greeter/app.py /app/
WORKDIR /app
ENV PYTHONUNBUFFERED=1
