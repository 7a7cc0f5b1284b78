"""A Hugging Face Trainer with LoRA, accumulation, clipping and bfloat16, and one bad sample."""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

STEPS, ACCUMULATED, BATCH = 6, 3, 4


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
        lora = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
        self.language = get_peft_model(LlamaForCausalLM(config), lora)
        self.project = nn.Linear(6, 16)

    def forward(self, input_ids, image, index, labels):
        words = self.language.get_input_embeddings()(input_ids)
        embedded = words + self.project(image)[:, None]
        return {"loss": self.language(inputs_embeds=embedded, labels=labels).loss}


class Witness(Trainer):
    """Notes the Trainer's own step for each sample, and the sample's row in its batch."""

    def training_step(self, model, inputs, *args, **kwargs):
        for row, index in enumerate(inputs["index"].tolist()):
            self.seen[index] = {"step": self.state.global_step, "row": row}
        return super().training_step(model, inputs, *args, **kwargs)


class Interrupt(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == 2


def train(name, bad=None, resume=None, interrupted=False):
    set_seed(0)
    count = STEPS * ACCUMULATED * BATCH
    words, images = torch.randint(50, (count, 5)), torch.randn(count, 6)
    if bad is not None:
        images[bad, 3] = torch.nan
    samples = [
        {"input_ids": words[index], "labels": words[index], "image": images[index], "index": index}
        for index in range(count)
    ]
    arguments = TrainingArguments(
        name,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        max_grad_norm=1.0,
        bf16=True,
        use_cpu=True,
        max_steps=STEPS,
        save_steps=2,
        learning_rate=1e-2,
        report_to=[],
        disable_tqdm=True,
    )
    model = Captioner()
    callbacks = [Interrupt()] if interrupted else []
    trainer = Witness(model, arguments, train_dataset=samples, callbacks=callbacks)
    trainer.seen = {}
    trainer.train(resume_from_checkpoint=resume)
    finite = all(weight.isfinite().all() for weight in model.parameters())
    truth = {"finite": finite, "steps": trainer.state.global_step, "seen": trainer.seen}
    Path(f"{name}.json").write_text(json.dumps(truth))
