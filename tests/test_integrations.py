"""The one line for Trainer, Lightning and diffusers, on batches of changing size."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

from tests.helpers import assert_close, on_xla

pytestmark = pytest.mark.slow
LENGTHS = 9, 10, 11, 12, 10, 9


def test_trainer(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = hf.BertConfig(vocab_size=64, num_hidden_layers=1, **sizes, **dropout)
    eager = hf.BertForQuestionAnswering(config)
    ours = copy.deepcopy(eager)
    ours.compile(backend="xla")

    def collate(lengths):
        ids = nn.utils.rnn.pad_sequence([torch.arange(1, n + 1) for n in lengths], True)
        ends = torch.tensor(lengths) - 1
        answer = {"start_positions": ends // 2, "end_positions": ends}
        return {"input_ids": ids, "attention_mask": ids.ne(0).long(), **answer}

    settings = {"per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1}
    arguments = hf.TrainingArguments(
        tmp_path, save_strategy="no", report_to=[], use_cpu=True, **settings
    )
    expected = hf.Trainer(eager, arguments, collate, [*LENGTHS]).train().training_loss
    with on_xla(executions=18, compiles=4):  # the first length, and the bucket
        loss = hf.Trainer(ours, arguments, collate, [*LENGTHS]).train().training_loss
    assert loss == pytest.approx(expected, 1e-5)
    assert_close(ours.state_dict(), eager.state_dict())


def test_lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Conv1d(3, 4, 3, bias=False), nn.BatchNorm1d(4), nn.GELU())

        def training_step(self, batch):
            return self.net(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(task):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(task, loader)

    eager, batches = Task(), [torch.randn(2, 3, length) for length in LENGTHS]
    ours = copy.deepcopy(eager)
    fit(eager)
    with on_xla(executions=12, compiles=4):
        fit(torch.compile(ours, backend="xla"))
    assert_close(ours.state_dict(), eager.state_dict())


def test_diffusers():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    pipe = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())

    def images():
        settings = {"num_inference_steps": 2, "output_type": "np"}
        return [pipe(n, torch.Generator().manual_seed(n), **settings).images for n in (2, 5, 6)]

    expected = images()
    pipe.unet.compile(backend="xla")
    with on_xla(executions=6, compiles=2):
        assert_close(images(), expected, rtol=1e-3, atol=1e-3)
