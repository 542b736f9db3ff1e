# Any file whose format can be detected. For other columns, add templates: prompt: "{text}", completion: "{label}".
path: ???
