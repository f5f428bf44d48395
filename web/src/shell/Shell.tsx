import { ActionIcon, Alert, AppShell, Avatar, Box, Burger, Group, NavLink, Stack, Text, Tooltip } from "@mantine/core";
import { useComputedColorScheme, useMantineColorScheme } from "@mantine/core";
import { useDisclosure, useMediaQuery } from "@mantine/hooks";
import { modals } from "@mantine/modals";
import { notifications } from "@mantine/notifications";
import { LogOut, type LucideIcon, Moon, Sun, WifiOff } from "lucide-react";
import { type ReactNode, useEffect, useRef } from "react";
import { Link, useLocation } from "wouter";
import { useOutage } from "../api/feeds";
import { signOut, useViewer } from "../api/session";
import { formatClock, sentence } from "../components";
import { Logo } from "./Logo";

export interface Destination {
  label: string;
  href: string;
  icon: LucideIcon;
  /** Other paths that belong to it. */
  also?: string[];
}

export function Shell({ destinations, children }: { destinations: Destination[]; children: ReactNode }) {
  const [isOpen, menu] = useDisclosure();
  const [path] = useLocation();
  const isWide = useMediaQuery("(min-width: 48em)", true, { getInitialValueInEffect: false });
  const main = useRef<HTMLElement>(null);
  const section = `/${path.split("/")[1]}`;

  useEffect(menu.close, [path]);
  // What a session had open must not outlast it.
  useEffect(() => () => (modals.closeAll(), notifications.clean()), []);

  return (
    <AppShell
      header={{ height: 52, collapsed: isWide }}
      navbar={{ width: 224, breakpoint: "sm", collapsed: { mobile: !isOpen } }}
      padding={{ base: "sm", sm: "lg" }}
    >
      <a className="skip-link" href="#main" onClick={(event) => (event.preventDefault(), main.current?.focus())}>
        Skip to the content
      </a>
      {!isWide && (
        <AppShell.Header>
          <Group h="100%" px="sm" justify="space-between">
            <Logo />
            <Burger opened={isOpen} onClick={menu.toggle} size="sm" aria-label="Menu" aria-expanded={isOpen} />
          </Group>
        </AppShell.Header>
      )}
      <AppShell.Navbar p="sm" inert={!isWide && !isOpen}>
        {isWide && (
          <Box px={8} pt={8} pb="lg">
            <Logo />
          </Box>
        )}
        <Stack gap={2} flex={1}>
          {destinations.map(({ label, href, icon: Icon, also = [] }) => (
            <NavLink
              key={href}
              component={Link}
              href={href}
              label={label}
              leftSection={<Icon size={17} />}
              aria-current={[href, ...also].includes(section) ? "page" : undefined}
              onClick={menu.close}
            />
          ))}
        </Stack>
        <Account />
      </AppShell.Navbar>
      <AppShell.Main id="main" ref={main} tabIndex={-1}>
        <OutageNotice />
        {children}
      </AppShell.Main>
    </AppShell>
  );
}

function OutageNotice() {
  const outage = useOutage();
  if (!outage) return null;
  return (
    <Box pos="sticky" top="calc(var(--app-shell-header-offset, 0px) + 8px)" mb="md" bg="var(--page)" style={{ zIndex: 50 }}>
      <Alert color="yellow" py="xs" icon={<WifiOff size={18} />}>
        <b>Out of date since {formatClock(outage.since)}.</b> {sentence(outage.cause)} Trying again.
      </Alert>
    </Box>
  );
}

function Account() {
  const { isAdmin, owner, namespace } = useViewer();
  const { setColorScheme } = useMantineColorScheme();
  const other = useComputedColorScheme() === "dark" ? "light" : "dark";
  return (
    <Group gap={4} wrap="nowrap" pt="sm" style={{ borderTop: "1px solid var(--line)" }}>
      <Avatar size={28} radius="md" color={isAdmin ? "orange" : "indigo"} aria-hidden>
        {(owner ?? "A")[0].toUpperCase()}
      </Avatar>
      <Box flex={1} miw={0} pl={4} role="group" aria-label="Signed in as">
        <Text size="xs" fw={600} truncate title={owner}>
          {owner ?? "Administrator"}
        </Text>
        <Text size="xs" c="dimmed" truncate title={namespace}>
          {isAdmin ? "All owners" : `in ${namespace}`}
        </Text>
      </Box>
      <IconButton label={`Use the ${other} theme`} icon={other === "dark" ? Moon : Sun} onClick={() => setColorScheme(other)} />
      <IconButton label="Sign out" icon={LogOut} onClick={signOut} />
    </Group>
  );
}

function IconButton({ label, icon: Icon, onClick }: { label: string; icon: LucideIcon; onClick: () => void }) {
  return (
    <Tooltip label={label}>
      <ActionIcon variant="subtle" color="gray" aria-label={label} onClick={onClick}>
        <Icon size={16} />
      </ActionIcon>
    </Tooltip>
  );
}
