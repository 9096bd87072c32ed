"""A DCGAN on small images. Both networks have BatchNorm, and the discriminator is called three times in a step."""

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
NOISE, WIDTH = 16, 16


def up(inputs, outputs, stride, padding):
    layer = nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False)
    return layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)


generator = nn.Sequential(
    *up(NOISE, 2 * WIDTH, 1, 0),
    *up(2 * WIDTH, WIDTH, 2, 1),
    nn.ConvTranspose2d(WIDTH, 3, 4, 2, 1, bias=False),
    nn.Tanh(),
).to(device)
discriminator = nn.Sequential(
    nn.Conv2d(3, WIDTH, 4, 2, 1, bias=False),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(WIDTH, 2 * WIDTH, 4, 2, 1, bias=False),
    nn.BatchNorm2d(2 * WIDTH),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(2 * WIDTH, 1, 4, bias=False),
    nn.Sigmoid(),
).to(device)
for_generator, for_discriminator = (
    torch.optim.Adam(net.parameters(), lr=2e-4, betas=(0.5, 0.999)) for net in (generator, discriminator)
)


def judged(images, label):
    scores = discriminator(images).view(-1)
    return F.binary_cross_entropy(scores, torch.full_like(scores, label))


for real in torch.utils.data.DataLoader(torch.rand(128, 3, 16, 16) * 2 - 1, batch_size=32, shuffle=True):
    discriminator.zero_grad()
    judged(real.to(device), 1.0).backward()
    fake = generator(torch.randn(len(real), NOISE, 1, 1, device=device))
    judged(fake.detach(), 0.0).backward()
    for_discriminator.step()

    generator.zero_grad()
    loss = judged(fake, 1.0)
    loss.backward()
    for_generator.step()
    print(f"generator's loss {loss.item():.4f}")
