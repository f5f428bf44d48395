import { Anchor, Box, Breadcrumbs, Group, Paper, Stack, Text, Title } from "@mantine/core";
import { type ReactNode, useEffect, useId } from "react";
import { Link } from "wouter";

interface PageProps {
  title: string;
  description?: ReactNode;
  /** Beside the title, such as a status. */
  badge?: ReactNode;
  actions?: ReactNode;
  /** The pages above this one. */
  crumbs?: { label: string; href: string }[];
  children?: ReactNode;
}

export function Page({ title, description, badge, actions, crumbs, children }: PageProps) {
  useEffect(() => void (document.title = `${title} · Sandfleet`), [title]);
  return (
    <Stack gap="md" maw={1500} mx="auto">
      <Group justify="space-between" align="flex-end" gap="sm">
        <Stack gap={4} miw={0}>
          {crumbs && (
            <Breadcrumbs fz="sm">
              {crumbs.map(({ label, href }) => (
                <Anchor key={href} component={Link} href={href} c="dimmed">
                  {label}
                </Anchor>
              ))}
            </Breadcrumbs>
          )}
          <Group gap="sm">
            <Title order={1} fz={22} lts="-0.01em" style={{ overflowWrap: "anywhere" }}>
              {title}
            </Title>
            {badge}
          </Group>
          {description && (
            <Text component="div" size="sm" c="dimmed">
              {description}
            </Text>
          )}
        </Stack>
        {actions && <Group gap="xs">{actions}</Group>}
      </Group>
      {children}
    </Stack>
  );
}

interface SectionProps {
  title: string;
  description?: ReactNode;
  actions?: ReactNode;
  /** For a table, which reaches the edges. */
  flush?: boolean;
  children?: ReactNode;
}

export function Section({ title, description, actions, flush, children }: SectionProps) {
  const id = useId();
  return (
    <Paper component="section" aria-labelledby={id} withBorder miw={0}>
      <Group justify="space-between" gap="xs" px="md" pt="sm" pb={flush ? 4 : "sm"}>
        <Box miw={0}>
          <Title id={id} order={2} fz={15} lh="30px">
            {title}
          </Title>
          {description && (
            <Text component="div" size="xs" c="dimmed">
              {description}
            </Text>
          )}
        </Box>
        {actions && <Group gap="xs">{actions}</Group>}
      </Group>
      {flush ? children : <Box px="md" pb="md">{children}</Box>}
    </Paper>
  );
}

export function Stat({ label, value, hint, color }: { label: string; value: ReactNode; hint?: ReactNode; color?: string }) {
  return (
    <Paper role="group" aria-label={label} withBorder px="md" py="sm">
      <Text size="xs" c="dimmed" fw={500}>
        {label}
      </Text>
      <Text component="div" fz={26} fw={600} lh={1.35} lts="-0.02em" c={color && `var(--mantine-color-${color}-light-color)`}>
        {value}
      </Text>
      {hint && (
        <Text component="div" size="xs" c="dimmed">
          {hint}
        </Text>
      )}
    </Paper>
  );
}
