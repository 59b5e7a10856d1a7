"""Two workers that are restarted, under each launcher at its fastest settings."""

import os

ENVIRONMENT = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "CUDA_VISIBLE_DEVICES": ""}
LAUNCHERS = {
    "reknit": ["reknit", "run", "-n", "2", "--max-restarts", "99"],
    "cold": ["reknit", "run", "-n", "2", "--max-restarts", "99", "--cold"],
    "torchrun": [
        *("torch.distributed.run", "--nproc-per-node=2", "--max-restarts=99", "--monitor-interval=0.01"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    ],
}
