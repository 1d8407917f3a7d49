"""Internal: what to write here for a setting of Axolotl, LLaMA-Factory or TRL."""

RENAMED = {
    "model": "base_model model_name_or_path",
    "model.revision": "revision_of_model model_revision",
    "model.tokenizer": "tokenizer_config",
    "model.chat_template": "chat_template_jinja chat_template_path",
    "model.template_args": "chat_template_kwargs",
    "model.new_tokens": "add_tokens add_special_tokens special_tokens",
    "sources": "datasets dataset dataset_name pretraining_dataset train_dataset",
    "sources[].subset": "dataset_config",
    "sources[].split": "dataset_train_split",
    "sources[].weight": "interleave_probs mix_strategy",
    "sources[].stream": "streaming dataset_streaming",
    "sources[].holdout": "val_set_size val_size",
    "sources[].eval_path": "test_datasets eval_dataset",
    "sources[].system": "default_system default_system_message",
    "sources[].columns": "field_messages field_instruction field_output field_chosen field_rejected dataset_text_field",
    "sources[].train_on": "train_on_inputs train_on_prompt roles_to_train mask_history assistant_only_loss "
    "completion_only_loss",
    "sources[].objective": "rl stage pref_loss",
    "sources[].beta": "rl_beta dpo_beta pref_beta",
    "sources[].overflow": "excess_length_strategy truncation_mode",
    "tune.method": "adapter finetuning_type use_peft",
    "tune.rank": "lora_r lora_rank r",
    "tune.alpha": "lora_alpha",
    "tune.dropout": "lora_dropout",
    "tune.targets": "lora_target_modules lora_target lora_target_linear target_modules",
    "tune.also_train": "lora_modules_to_save additional_target modules_to_save",
    "tune.dora": "peft_use_dora use_dora",
    "tune.quantize": "load_in_4bit quantization_bit",
    "tune.freeze": "unfrozen_parameters freeze_trainable_layers",
    "train.epochs": "num_epochs num_train_epochs",
    "train.steps": "max_steps",
    "train.max_length": "sequence_len cutoff_len max_seq_length",
    "train.batch_examples": "gradient_accumulation_steps micro_batch_size per_device_train_batch_size batch_size",
    "train.schedule": "lr_scheduler lr_scheduler_type",
    "train.warmup": "warmup_steps warmup_ratio",
    "train.betas": "adam_beta1 adam_beta2",
    "train.eps": "adam_epsilon",
    "eval.every": "eval_steps eval_strategy evals_per_epoch",
    "eval.patience": "early_stopping_patience early_stopping_steps",
    "eval.select": "load_best_model_at_end metric_for_best_model",
    "checkpoints.every": "save_steps save_strategy saves_per_epoch",
    "checkpoints.keep": "save_total_limit",
    "compute.precision": "bf16 fp16",
    "compute.zero_stage": "deepspeed fsdp fsdp_config",
    "compute.activation_checkpointing": "gradient_checkpointing disable_gradient_checkpointing",
    "compute.compile": "torch_compile",
    "compute.sequence_parallel": "context_parallel_size sequence_parallel_degree",
    "export.hub": "hub_model_id export_hub_model_id push_to_hub",
    "export.merge": "merge_lora",
    "name": "run_name wandb_name",
    "trackers": "report_to use_wandb use_mlflow use_tensorboard wandb_project",
}
"""By our key."""

_DIFFERENCES = {
    "sources": "It is a list, each with a path.",
    "sources[].train_on": "It is answers, last or all.",
    "sources[].objective": "It is sft, dpo or kto, and follows from the rows unless given.",
    "tune.method": "It is lora or full; for QLoRA add tune.quantize: 4bit.",
    "tune.targets": "Unless given, it is all linear layers.",
    "tune.quantize": "Its value is 4bit.",
    "tune.freeze": "It names what does not train.",
    "train.batch_examples": "It is a whole step: per device, times accumulation, times devices.",
    "compute.precision": "It is bf16, fp16 or fp32, and follows the device unless given.",
    "compute.zero_stage": "It is 0 to 3, and is chosen to fit the memory unless given.",
}

NOT_NEEDED = {
    "Give the folder to the command: --output.": "output_dir dataset_prepared_path export_dir",
    "Remove it: the same command goes on from its last checkpoint.": "resume_from_checkpoint "
    "auto_resume_from_checkpoints overwrite_output_dir",
    "Remove it: examples are always packed, and cannot see each other.": "sample_packing eval_sample_packing packing "
    "neat_packing padding_free pad_to_sequence_len",
    "Remove it: kernels are chosen for the device.": "flash_attention flash_attn attn_implementation use_liger_kernel "
    "enable_liger_kernel tf32",
    "Remove it: the optimizer is AdamW.": "optimizer optim",
    "Remove it: every step is logged.": "logging_steps plot_loss",
    "Remove it: the rows' shape is recognised, and sources[].columns names unusual columns.": "type dataset_dir",
    "Remove it: the model's own chat template is used, unless model.chat_template gives another.": "template",
    "Remove it: the base is held in 16 bits, or with tune.quantize: 4bit in four.": "load_in_8bit",
    "A repository on the Hub is private unless export.hub.public is true.": "hub_private_repo",
    "Remove it: specs are stored, so the token comes from HF_TOKEN.": "hub_token hf_hub_token",
}
"""By the advice."""


def advice_for(key: str) -> str | None:
    for ours, theirs in RENAMED.items():
        if key in theirs.split():
            return f"Did you mean {ours}? {_DIFFERENCES.get(ours, '')}".strip()
    return next((advice for advice, theirs in NOT_NEEDED.items() if key in theirs.split()), None)
