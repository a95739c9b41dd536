extends: job.yaml
run: {dir: local}
mesh: {fsdp: 2}
checkpoint: {every: 3 steps, keep_every: 0, archive: null, local: {dir: pieces, every: 5 steps, copies: 1}}
