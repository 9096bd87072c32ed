"""A LoRA on the U-Net of a text-to-image model, as diffusers' training script has it."""

import tiny
import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from torch.nn import functional as F

torch.manual_seed(0)
accelerator, noise_scheduler = Accelerator(cpu=tiny.ON_CPU), DDPMScheduler()
unet = UNet2DConditionModel(
    sample_size=8,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
    block_out_channels=(8, 16),
    layers_per_block=1,
    norm_num_groups=4,
    cross_attention_dim=8,
    attention_head_dim=2,
)
unet.requires_grad_(False)
unet.add_adapter(LoraConfig(r=4, init_lora_weights="gaussian", target_modules=["to_k", "to_q", "to_v", "to_out.0"]))
adapters = [parameter for parameter in unet.parameters() if parameter.requires_grad]
unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(adapters, lr=1e-4))
losses = []

unet.train()
for _ in range(3):
    latents, noise = torch.randn(2, 8, 4, 8, 8, device=accelerator.device)
    captions = torch.randn(8, 5, 8, device=accelerator.device)
    timesteps = torch.randint(noise_scheduler.config.num_train_timesteps, (8,), device=accelerator.device)
    predicted = unet(noise_scheduler.add_noise(latents, noise, timesteps), timesteps, captions, return_dict=False)[0]
    loss = F.mse_loss(predicted.float(), noise.float())
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(adapters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

result = {"losses": losses, "saved": get_peft_model_state_dict(accelerator.unwrap_model(unet))}
