import { createTheme, type CSSVariablesResolver } from "@mantine/core";

const SANS = "Inter, system-ui, sans-serif";

export const theme = createTheme({
  primaryColor: "indigo",
  primaryShade: 7,
  defaultRadius: "md",
  respectReducedMotion: true,
  cursorType: "pointer",
  fontFamily: SANS,
  headings: { fontFamily: SANS, fontWeight: "600" },
  colors: {
    dark: ["#dfe2e8", "#b9bfca", "#969eac", "#69717f", "#343a46", "#282d37", "#1f232b", "#171a20", "#111318", "#0c0d11"],
  },
  components: {
    Anchor: { defaultProps: { inherit: true } },
    Badge: { defaultProps: { variant: "light", radius: "sm", tt: "none", fw: 600 } },
    Button: { defaultProps: { fw: 500 } },
    Modal: { defaultProps: { centered: true, closeButtonProps: { "aria-label": "Close" } } },
    Table: { defaultProps: { verticalSpacing: "xs", horizontalSpacing: "md" } },
    Tooltip: { defaultProps: { events: { hover: true, focus: true, touch: true }, multiline: true, maw: 360 } },
  },
});

// Mantine's own greys and tints are too faint to read on white.
export const variables: CSSVariablesResolver = () => ({
  variables: {},
  light: {
    "--page": "#f6f7f9",
    "--line": "#e3e6eb",
    "--mantine-color-text": "#1a1d24",
    "--mantine-color-dimmed": "#626b79",
    "--mantine-color-teal-light-color": "#087553",
    "--mantine-color-yellow-light-color": "#8f5b00",
    "--mantine-color-orange-light-color": "#b8400b",
    "--mantine-color-red-light-color": "#c22828",
    "--mantine-color-blue-light-color": "#1864ab",
    "--mantine-color-gray-light-color": "#525a66",
  },
  dark: { "--page": "#111318", "--line": "#282d37" },
});
