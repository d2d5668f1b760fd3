"""Fine-tuning a Hugging Face model with optax. Give a model's name, or a small one is made."""

import sys

import jax
import numpy as np
import optax
import torch
import transformers

import dynamo_xla

torch.manual_seed(0)
if sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
else:
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=4, vocab_size=100)
    model = transformers.GPT2LMHeadModel(config)
tokens = np.random.default_rng(0).integers(100, size=(4, 16))

states, forward = dynamo_xla.extract_jax(model.eval())
optimizer = optax.adamw(1e-3, weight_decay=0.01)


@jax.jit
def step(states: optax.Params, moments: optax.OptState, tokens: jax.Array) -> tuple:
    def loss_of(states: optax.Params) -> jax.Array:
        return forward(states, (tokens,), {"labels": tokens})["loss"]

    loss, grads = jax.value_and_grad(loss_of)(states)
    updates, moments = optimizer.update(grads, moments, states)
    return optax.apply_updates(states, updates), moments, loss


moments, in_torch, losses = optimizer.init(states), torch.optim.AdamW(model.parameters()), []
for _ in range(10):
    states, moments, loss = step(states, moments, tokens)
    in_torch.zero_grad()
    plain_loss = model(torch.tensor(tokens), labels=torch.tensor(tokens)).loss
    plain_loss.backward()
    in_torch.step()
    losses.append((float(loss), plain_loss.item()))

print(f"loss: {losses[0][0]:.3f} at first, {losses[-1][0]:.3f} at last")
print("agrees with plain torch:", np.allclose(*zip(*losses, strict=True), rtol=1e-3))
# A tied weight has only its first name, so `strict` is off.
model.load_state_dict({name: torch.tensor(np.array(x)) for name, x in states.items()}, strict=False)
