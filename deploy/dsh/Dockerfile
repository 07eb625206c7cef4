# An image with DSH, for compose.yaml and the Kubernetes examples. Add the tools that your agent needs.
ARG BASE=node:24
FROM ${BASE}
WORKDIR /opt/dsh
# DSH 0.1.0-rc.8 boots only with the overrides in this file, and installs only with pnpm.
COPY package.json .
RUN npm install --global pnpm@10 && pnpm install --ignore-scripts && install -d -o 1000 -g 1000 /workspace
ENV PATH=/opt/dsh/node_modules/.bin:$PATH
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["dsh"]
