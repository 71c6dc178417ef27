# Untried: this image has never been built.
#
#   docker build -t samebits .
#   docker run -p 127.0.0.1:8000:8000 -v samebits:/home/samebits/.cache samebits \
#       serve HuggingFaceTB/SmolLM2-135M-Instruct --host 0.0.0.0
#
# The volume keeps the downloads, and the kernels that are compiled for the host's CPU.
FROM python:3.11-slim

# As in --build-arg EXTRAS=[ray,plot]
ARG EXTRAS=""
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir "/source${EXTRAS}" && rm -r /source \
    && useradd --create-home samebits && install -d -o samebits /home/samebits/.cache

USER samebits
WORKDIR /home/samebits
EXPOSE 8000
ENTRYPOINT ["samebits"]
CMD ["--help"]
