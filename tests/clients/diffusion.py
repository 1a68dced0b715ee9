import torch
from common import OUTPUT, record, weights_of
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

from accelerate import Accelerator


accelerator, noising = Accelerator(), DDPMScheduler()
torch.manual_seed(0)
blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
model = UNet2DModel(8, block_out_channels=[32, 32], layers_per_block=1, norm_num_groups=8, **blocks)
start, average = weights_of(model.parameters()), EMAModel(model.parameters())
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
average.to(accelerator.device)

torch.manual_seed(accelerator.process_index)
for _ in range(12):
    images, noise = (make(4, 3, 8, 8, device=accelerator.device) for make in (torch.rand, torch.randn))
    times = torch.randint(1000, (4,), device=accelerator.device)
    accelerator.backward((model(noising.add_noise(images, noise, times), times).sample - noise).square().mean())
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    average.step(model.parameters())
accelerator.save_state(OUTPUT)
record(accelerator, optimizer, weights_of(average.shadow_params) - start)
accelerator.end_training()
