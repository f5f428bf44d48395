import "@mantine/core/styles.css";
import "@mantine/notifications/styles.css";
import "uplot/dist/uPlot.min.css";
import "./styles.css";

import { MantineProvider } from "@mantine/core";
import { ModalsProvider } from "@mantine/modals";
import { Notifications } from "@mantine/notifications";
import { createRoot } from "react-dom/client";
import { App } from "./App";
import { SignedIn } from "./shell/SignIn";
import { theme, variables } from "./theme";

createRoot(document.getElementById("app")!).render(
  <MantineProvider theme={theme} cssVariablesResolver={variables} defaultColorScheme="auto">
    <ModalsProvider>
      <Notifications limit={4} />
      <SignedIn>
        <App />
      </SignedIn>
    </ModalsProvider>
  </MantineProvider>,
);
