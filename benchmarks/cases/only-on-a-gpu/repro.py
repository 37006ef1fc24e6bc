import torch


@torch.compile(mode="reduce-overhead")
def advance(state):
    return state.cos() + 1


state = torch.zeros(16, device="cuda")
history = [advance(state) for _ in range(4)]
print(torch.stack(history))
