# Grade-school maths problems (Cobbe et al., MIT licence), from the hub.
path: openai/gsm8k
name: main
prompt: "{question}"
completion: "{answer}"
