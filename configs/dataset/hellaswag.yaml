# Sentence endings (Zellers et al., MIT licence), from the hub. They continue a text, so no chat template is used.
path: Rowan/hellaswag
format: hellaswag
chat_template: none
