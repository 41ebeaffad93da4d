"""The runs behind the files in `format_1/`. They use released names only."""

from peft import LoraConfig

import hf_dgsam
from tests.helpers import Net, make_trainer, vector_data

SAVING = {"save_strategy": "steps", "save_steps": 4, "max_steps": 8, "optim": "adamw_torch", "learning_rate": 0.02}
VALIDATING = {"eval_strategy": "steps", "eval_steps": 1}
CHECKPOINTS = {
    "dgsam_swa": {"method": "dgsam", "averaging": "swa"},
    "sdt": {"method": "sdt", "method_kwargs": {"intervals": 2}},
    "swad_groupdro": {"method": "sam", "objective": "groupdro", "averaging": "swad", **VALIDATING},
    "coral": {"method": "dgsam", "objective": "coral"},
    "lora": {"method": "dgsam", "averaging": "ema"},
}
SHARPNESS_COMMAND = (
    "sharpness --model_name_or_path run --dataset_name pictures.zip --domains photo sketch --max_rows 3 --probes 2 "
    "--lanczos_steps 3 --ascent_steps 2 --surface_points 2 --plots"
)


def checkpoint_trainer(name):
    settings = SAVING | CHECKPOINTS[name] | {"output_dir": name}
    if name != "lora":
        return make_trainer(Net(dropout=0.2), trainer={"eval_dataset": vector_data(seed=1)}, **settings)
    splits = hf_dgsam.leave_one_domain_out(hf_dgsam.load_domain_dataset("pictures.zip"), "sketch")
    adapter = LoraConfig(r=2, target_modules="all-linear")
    return make_trainer("base", splits["train"], {"peft_config": adapter}, **settings)
