"""A convolutional network in PyTorch, on any number of workers.

kvstore launch -n 2 -- python examples/pytorch.py
"""

import torch
from digits import BATCH, TRAINING, load
from torch import nn

import kvstore

images, labels, _ = map(torch.from_numpy, load())
images = images.reshape(-1, 1, 8, 8)

torch.manual_seed(0)  # so that every worker draws the same batches
network = nn.Sequential(
    nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10)
)

kv = kvstore.create("dist_sync")
model = kvstore.torch.DataParallel(network, kv)

optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
for _ in range(8):
    for batch in torch.randperm(TRAINING).split(BATCH):
        mine = batch[kv.rank :: kv.num_workers]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[mine]), labels[mine]).backward()
        optimizer.step()

model.eval()
right = model(images[TRAINING:]).argmax(dim=1) == labels[TRAINING:]
print(f"accuracy on held-out images: {right.float().mean():.1%}")
kv.close()
