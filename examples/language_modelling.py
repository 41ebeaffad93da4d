"""A task with its own loss and collator needs nothing more than a domain column.

    python examples/language_modelling.py TABLE.csv HELD_OUT_DOMAIN [MODEL] [UPDATES]

The table needs a `text` and a `domain` column.
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from hf_dgsam import DGConfig, DGTrainer, leave_one_domain_out, load_domain_dataset


def main(
    table: str, held_out: str, model_name: str = "distilbert/distilgpt2", updates: str = "30"
) -> tuple[float, float]:
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    dataset = load_domain_dataset(table, label_column=None).select_columns(["text", "domain"])
    dataset = dataset.map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=64), batched=True)
    splits = leave_one_domain_out(dataset, held_out)

    trainer = DGTrainer(
        model=AutoModelForCausalLM.from_pretrained(model_name),
        args=DGConfig("runs/language-model", per_domain_batch_size=4, max_steps=int(updates), save_strategy="no"),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=splits["train"],
        eval_dataset=splits["validation"],
    )
    before = trainer.evaluate(splits["test"], metric_key_prefix="test")["test_loss"]
    trainer.train()
    after = trainer.evaluate(splits["test"], metric_key_prefix="test")["test_loss"]
    print(f"Loss on {held_out}: {before:.3f} before, {after:.3f} after.")
    return before, after


if __name__ == "__main__":
    main(*sys.argv[1:])
