"""What `torch.cuda.make_graphed_callables` does to its caller, without a GPU.

As in a real graph, each call overwrites the inputs, the output and the gradients of the last.
"""

import torch


def make_graphed_callables(function, samples, **_):
    leaves = [each for each in samples if each.requires_grad]
    output = function(*samples).detach().clone()  # This is its warm-up.
    gradients = {id(each): torch.zeros_like(each) for each in leaves}
    latest = []

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(_, *arguments):
            for sample, argument in zip(samples, arguments, strict=True):
                if sample.data_ptr() != argument.data_ptr():
                    assert sample.shape == argument.shape
                    sample.data.copy_(argument)
            with torch.set_grad_enabled(bool(leaves)), _keeping_its_own_activations():
                latest[:] = [function(*samples)]
            return output.copy_(latest[0]).detach()

        @staticmethod
        def backward(_, upstream):
            found = torch.autograd.grad(latest, leaves, upstream)
            for leaf, gradient in zip(leaves, found, strict=True):
                gradients[id(leaf)].copy_(gradient)
            return tuple(gradients[id(each)].detach() for each in samples)

    return Graphed.apply


def capture_with(function, monkeypatch):
    """Lets onav capture graphs with this function, and asks no GPU about its waits."""
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", function)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)


def _keeping_its_own_activations():
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
