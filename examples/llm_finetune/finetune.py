"""Fine-tune a model: python examples/llm_finetune/finetune.py --config x.yaml [overrides]. Also under torchrun."""

import meshtune

if __name__ == "__main__":
    with meshtune.command_line(checks_paths=True) as config:
        recipe = meshtune.FinetuneRecipe(config)
        recipe.setup()
        recipe.run_train_validation_loop()
