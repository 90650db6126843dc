# One image for the scheduler, the workers and the client. Build it from the repository's root.
FROM python:3.12-slim
COPY pyproject.toml README.md /source/
COPY bigkrr /source/bigkrr
RUN pip install --no-cache-dir "/source[s3]"
# Whichever user runs the image needs a place for compiled code.
ENV HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
USER 1000:1000
WORKDIR /job
CMD ["bigkrr", "--help"]
