"""TRL's trainers on tiny models."""

import torch
import trl
from datasets import Dataset

from samebits.trl import GRPOTrainer

QUESTIONS = Dataset.from_dict({"prompt": ["a" * length for length in range(1, 33)]})
GAP = "sampling/sampling_logp_difference/max"


def odd_ids(completion_ids, **_):
    return [sum(token % 2 for token in own) / len(own) for own in completion_ids]


def trainer(model, folder, kind=GRPOTrainer, teacher=None, **settings):
    """`settings` are the trainer's keywords and its config's fields."""
    keywords = ("peft_config", "rollout_func", "api_key", "engine_options")
    own = {name: settings.pop(name) for name in keywords if name in settings}
    usual = {"max_steps": 3, "learning_rate": 3e-3, "logging_steps": 1, "max_completion_length": 8}
    usual |= {"per_device_train_batch_size": 8, "temperature": 0.8}
    usual |= {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    usual |= {} if teacher else {"num_generations": 4}
    args = getattr(trl, kind.__name__.replace("Trainer", "Config"))(str(folder), **usual | settings)
    return kind(
        str(model), str(teacher) if teacher else odd_ids, args, train_dataset=QUESTIONS, **own
    )


def logged(trained, name):
    return [entry[name] for entry in trained.state.log_history if name in entry]


def weights(trained):
    return torch.cat([parameter.detach().flatten() for parameter in trained.model.parameters()])
