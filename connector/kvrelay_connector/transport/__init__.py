"""How KV bytes get from one worker's memory to another's."""
