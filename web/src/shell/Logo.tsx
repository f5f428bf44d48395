import { Group, Text } from "@mantine/core";

export function Logo() {
  return (
    <Group gap={10} wrap="nowrap">
      <img src="/static/icon.svg" alt="" width={26} height={26} />
      <Text fw={650} fz={17} lts="-0.02em">
        Sandfleet
      </Text>
    </Group>
  );
}
