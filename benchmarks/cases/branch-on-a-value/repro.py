import torch


def clip(update):
    if update.norm() > 1:
        return update / update.norm()
    return update


torch.compile(clip, backend="eager", fullgraph=True)(torch.ones(9))
