"""torchvision loads its operators only beside its own build of torch. ResNet needs none."""

import torch

torch.library.register_fake = lambda *_, **__: lambda function: function
